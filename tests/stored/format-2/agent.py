def respond(request):
    return request["messages"][-1]["content"] if "Repeat" in request["prompts"]["main"] else "不知道"
