"""One module for each HTTP API that models are served with. Each implements the `backend.Api` protocol.

The rest of promptvet uses OpenAI's chat format, and these modules translate to and from it. A parameter that needs no
translation is passed through unchanged. `server.py` calls the modules through the protocol, which fixes their
functions' signatures, so some arguments are unused.
"""
