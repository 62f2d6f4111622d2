"""Figures and pages, from tables."""

from mechicl.report.figures import curves, dots, heatmaps
from mechicl.report.page import Page, Section
from mechicl.report.results import results_page
