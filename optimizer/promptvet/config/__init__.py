"""What the user wrote: the experiment file, its prompts and their templates."""
