"""Decides which role runs on which device, and estimates whether each fits in memory."""
