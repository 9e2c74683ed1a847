"""Serves the live page."""

from fastapi import FastAPI


def add_page(app: FastAPI, metrics_prefix: str) -> None:
    pass
