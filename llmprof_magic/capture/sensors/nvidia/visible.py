"""Which cards this process can use. NVML itself ignores CUDA_VISIBLE_DEVICES."""

from __future__ import annotations

import os

import pynvml

from llmprof_magic.capture import torch_cuda
from llmprof_magic.capture.sensors.nvidia.card import Card
from llmprof_magic.capture.sensors.nvidia.query import Query


def seen_by_cuda(cards: list[Card]) -> list[Card]:
    """The cards that a running CUDA names by UUID; none before it runs."""
    uuids = torch_cuda.uuids() or []
    return [card for card in cards if torch_cuda.bare_uuid(card.uuid) in uuids]


def visible(cards: list[Card]) -> tuple[list[Card], bool]:
    """The cards to watch, and whether they are certain to be just the visible ones."""
    if confirmed := seen_by_cuda(cards):
        return confirmed, True
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return cards, True
    chosen: dict[int, Card] = {}
    by_number = False
    for entry in (part.strip() for part in setting.split(",")):
        card = _named(entry, cards)
        if card is None:  # CUDA stops at the first entry that it cannot use.
            break
        chosen[card.index] = card
        by_number |= entry.isdecimal()
    # CUDA counts fastest first and NVML by bus, so with unlike cards a number is ambiguous.
    unlike = len({card.name for card in cards}) > 1
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if by_number and unlike and not by_bus and len(chosen) < len(cards):
        return cards, False
    return [card for card in cards if card.index in chosen], True


def _named(entry: str, cards: list[Card]) -> Card | None:
    matches = []
    if entry.isdecimal():
        matches = cards[int(entry) : int(entry) + 1]
    elif entry.startswith("GPU-"):
        matches = [card for card in cards if card.uuid.startswith(entry)]
    elif entry.startswith("MIG-"):
        handle = Query(lambda: pynvml.nvmlDeviceGetHandleByUUID(entry)).insist()
        if handle is not None:
            board = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
            index = pynvml.nvmlDeviceGetIndex(board)
            matches = [card for card in cards if card.index == index]
            for card in matches:
                if not card.is_slice:
                    card.use_slice(handle)
    return matches[0] if len(matches) == 1 else None
