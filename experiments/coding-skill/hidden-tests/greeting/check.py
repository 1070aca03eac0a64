import unittest

from billing.text import greeting


class Check(unittest.TestCase):
    def test_greeting(self):
        self.assertEqual(greeting(" Ann "), "Dear Ann,")
        self.assertEqual(greeting("  "), "Dear customer,")
