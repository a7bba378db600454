"""Recordings that a test lays out event by event."""

import numpy as np

from memfit.formats import memfit_file
from memfit.timeline.log import EVENT, About, Category, Device, Frame, Kind, Log, Site, Sites

MIB = 2**20


class Script:
    """One event each millisecond."""

    def __init__(self):
        self.sites, self.rows = Sites(), []

    def add(self, kind, address=0, nbytes=0, device=0, detail=0, **site):
        number = self.sites.number(Site(**site))
        self.rows.append((10**6 * len(self.rows), address, nbytes, number, kind, device, detail))

    def allocate(self, nbytes, category=Category.ACTIVATION, line=1, device=0, **site):
        """Gives what `free` takes."""
        address = 2**40 + 2**32 * len(self.rows)
        site = {"stack": (Frame("model.py", line, "forward"),), "category": category} | site
        self.add(Kind.ALLOCATE, address, nbytes, device, **site)
        return address, nbytes, device

    def free(self, block):
        self.add(Kind.FREE, *block)

    def save(self, path, about=None, capacity_bytes=None, **more):
        events = np.array(self.rows, EVENT)
        names = {it: f"cuda:{it - 1}" if it else "cpu" for it in {0, *events["device"].tolist()}}
        devices = {number: Device(name, capacity_bytes) for number, name in names.items()}
        with path.open("wb") as file:
            log = Log(events, self.sites.all, devices, about or About(is_complete=True), **more)
            memfit_file.write(log, file)
        return path


SPIKE_BYTES = 5 * MIB


def spiky(path):
    """Among 60,000 events, one holds 5 MiB. It is not the peak, which has a mark of its own."""
    script = Script()
    script.free(script.allocate(2 * SPIKE_BYTES, Category.INPUT))
    for at in range(30_000):
        script.free(script.allocate(MIB))
        if at == 17_003:
            script.free(script.allocate(SPIKE_BYTES, Category.RECOMPUTED, line=77))
    return script.save(path)
