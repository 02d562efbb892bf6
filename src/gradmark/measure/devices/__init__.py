"""Devices. Each kind is a class with the methods of `interface.Device`, and a line here."""

import torch

from gradmark.measure.devices.cpu import Cpu
from gradmark.measure.devices.cuda import Cuda
from gradmark.measure.devices.host_timed import HostTimed
from gradmark.measure.devices.interface import Device


def device_for(name: str, flush_l2: bool = True) -> Device:
    kind, _, number = name.partition(":")
    index = int(number) if number else None  # torch.device would wrap cuda:256 round to cuda:0
    if kind == "cuda":
        return Cuda(torch.cuda, index, flush_l2)
    return Cpu() if kind == "cpu" else HostTimed(kind, index)
