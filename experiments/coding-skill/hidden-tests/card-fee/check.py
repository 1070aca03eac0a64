import unittest

from billing.money import card_fee


class Check(unittest.TestCase):
    def test_card_fee(self):
        self.assertEqual(card_fee(1000), 29)
        self.assertEqual(card_fee(1030), 29)
        self.assertEqual(card_fee(34), 0)
