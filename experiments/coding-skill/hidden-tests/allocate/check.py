import unittest

from billing.money import allocate


class Check(unittest.TestCase):
    def test_allocate(self):
        self.assertEqual(allocate(600, [1, 2, 3]), [100, 200, 300])
        self.assertEqual(allocate(1000, [3, 3, 1]), [428, 428, 144])
