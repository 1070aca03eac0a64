"""The package's exception."""


class BillingError(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code
