"""One module for each API that models are served with. Each writes its requests and reads its replies.

The rest of promptvet speaks OpenAI's chat format. A parameter that an API does not spell differently goes as written.
"""
