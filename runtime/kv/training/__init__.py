"""Trains RestoreKV adapters. Only `student` and `trainer` need torch."""
