"""The gateway to every model, and the back ends that reach one: over HTTP, as a command, or in this process."""
