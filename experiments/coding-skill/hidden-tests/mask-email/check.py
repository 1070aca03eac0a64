import unittest

from billing.text import mask_email


class Check(unittest.TestCase):
    def test_mask_email(self):
        self.assertEqual(mask_email("roberta@example.org"), "r***@example.org")
        self.assertEqual(mask_email("jo@mail.example.com"), "j***@mail.example.com")
