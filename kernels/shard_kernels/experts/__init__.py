"""Mixtures of experts: the choice of experts for each row, and the products with them."""
