"""What customers and staff read."""


def greeting(name):
    return f"Dear {name},"
