"""Ways to turn a plan into pixels. Every one gets the same images and the same crops."""

from typing import Literal

RendererName = Literal["auto", "cpu", "device", "dali", "resident"]
