"""One module for each API that models are served with. Each implements `backend.Api`.

The rest of promptvet speaks OpenAI's chat format. A parameter that an API does not spell differently goes as written.
"""
