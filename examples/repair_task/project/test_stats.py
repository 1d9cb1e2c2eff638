import unittest

from stats import median


class Median(unittest.TestCase):
    def test_unsorted(self):
        self.assertEqual(median([3, 1, 2]), 2)
