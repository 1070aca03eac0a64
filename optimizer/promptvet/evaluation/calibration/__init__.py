"""Calibration: measures how well a judge (a model that scores answers) agrees with labels that people gave.

`labels` reads the labels, `probes` has the judges score the same answers, and `assessment` compares the two.
"""
