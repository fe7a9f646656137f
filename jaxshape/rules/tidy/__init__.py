"""Merges and cancels views, joins and constants, so that other rules meet one spelling."""
