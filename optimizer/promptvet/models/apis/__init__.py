"""The wire formats of models that are reached over HTTP.

`chat` is OpenAI's chat API, which most providers serve, and the form in which promptvet holds every request.
`native` reaches the providers' own APIs through pydantic-ai: `sdks` opens the library's model for each, and
`conversion` and `history` give it a request in its types. Those four are imported only when such a model is used.
"""
