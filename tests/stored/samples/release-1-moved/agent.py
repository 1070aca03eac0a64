def respond(request):
    return "billing"
