"""Fitted models, their internal estimators, and the quantities derived from them."""
