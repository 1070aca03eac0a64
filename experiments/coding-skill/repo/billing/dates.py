"""Calendar rules."""


def first_of_month(day):
    return day.replace(day=1)
