"""Global and shared memory, with a check on every access. Addresses are arrays over the threads that take part."""

import numpy as np

from emulator import Fault

SPACING = 2**40
"""Between buffers, so that no 32-bit index reaches from one into another."""
NOBODY, SEVERAL = -1, -2


def byte_places(offsets, used, limit):
    """For each offset, a row of the places that count. `used` has a flag for each byte of the access."""
    if (offsets % len(used)).any():
        raise Fault(f"an access of {len(used)} bytes is misaligned")
    places = offsets[:, None] + np.flatnonzero(used)
    if places.min() < 0 or places.max() >= limit:
        raise Fault(f"an access is out of bounds: bytes {places.min()} to {places.max()} of {limit}")
    return places


class GlobalMemory:
    """Inputs may only be read, and each byte of an output must be written exactly once."""

    def __init__(self, inputs, outputs):
        self.buffers = [x.reshape(-1).view(np.uint8) for x in (*inputs, *outputs)]
        self.writes = {number: np.zeros(x.nbytes, np.int32) for number, x in enumerate(outputs, len(inputs))}

    def address_of(self, number):
        return (number + 1) * SPACING

    def load(self, addresses, used, threads):
        number, places = self._locate(addresses, used)
        if number in self.writes:
            raise Fault("an output is read")
        return self.buffers[number][places]

    def store(self, addresses, used, threads, data):
        number, places = self._locate(addresses, used)
        if number not in self.writes:
            raise Fault("an input is written")
        np.add.at(self.writes[number], places, 1)
        if self.writes[number][places].max() > 1:
            raise Fault("a result is written twice")
        self.buffers[number][places] = data

    def check_complete(self):
        if not all(counts.all() for counts in self.writes.values()):
            raise Fault("a result is never written")

    def _locate(self, addresses, used):
        number = round(addresses[0] / SPACING) - 1
        if not 0 <= number < len(self.buffers):
            raise Fault("an access is out of bounds: it is near no buffer")
        return number, byte_places(addresses - self.address_of(number), used, self.buffers[number].size)


class SharedMemory:
    """Between two barriers, a byte that one thread writes is out of bounds for all others.

    That rule holds or fails whatever order threads run in, so one order is enough to find a missing barrier.
    """

    def __init__(self, blocks, threads_per_block, size):
        self.threads_per_block = threads_per_block
        self.bytes = np.zeros((blocks, size), np.uint8)
        self.filled = np.zeros((blocks, size), bool)
        self.writer = np.full((blocks, size), NOBODY, np.int32)
        self.reader = np.full((blocks, size), NOBODY, np.int32)

    def load(self, addresses, used, threads):
        places, thread = self._locate(addresses, used, threads)
        if _is_another(self.writer[places], thread).any():
            raise Fault("a barrier is missing: a thread reads what another has just written")
        if not self.filled[places].all():
            raise Fault("shared memory is read before it is written")
        read_before = _is_another(self.reader[places], thread)
        self.reader[places] = thread
        also_read = read_before | (self.reader[places] != thread)
        self.reader[tuple(index[also_read] for index in places)] = SEVERAL
        return self.bytes[places]

    def store(self, addresses, used, threads, data):
        places, thread = self._locate(addresses, used, threads)
        if _is_another(self.reader[places], thread).any():
            raise Fault("a barrier is missing: a thread overwrites what another has just read")
        written_before = _is_another(self.writer[places], thread)
        self.writer[places] = thread
        if (written_before | (self.writer[places] != thread)).any():
            raise Fault("a barrier is missing: two threads write to one place")
        self.bytes[places] = data
        self.filled[places] = True

    def pass_barrier(self, blocks):
        self.writer[blocks] = self.reader[blocks] = NOBODY

    def _locate(self, addresses, used, threads):
        thread = threads[:, None]
        places = byte_places(addresses, used, self.bytes.shape[1])
        return tuple(np.broadcast_arrays(thread // self.threads_per_block, places)), thread


def _is_another(recorded, thread):
    return (recorded != NOBODY) & (recorded != thread)
