"""Figures as Vega-Lite specifications, which the page draws and the store keeps as SVG and PDF."""
