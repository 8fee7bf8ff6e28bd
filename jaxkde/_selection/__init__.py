"""Bandwidth selection: rules of thumb, plug-in estimators and criterion minimization."""
