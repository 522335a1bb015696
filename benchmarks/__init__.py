"""Measurements that print figures and assert none. Run them from the checkout: python -m benchmarks.NAME"""
