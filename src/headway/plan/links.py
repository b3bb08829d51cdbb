"""The seconds that a collective takes, from where the mesh puts its devices."""

import math

from headway.plan.sheets import Hardware
from headway.sharding import MESH_AXES
from headway.sharding.table import Sizes


class Group:
    """The devices along some axes of a mesh. Those in one node or slice use its links, the others the network."""

    def __init__(self, hardware: Hardware, sizes: Sizes, axes: tuple[str, ...], efficiency: float) -> None:
        # Of the group's devices, `_near` share the fast links, and there are `_far` such sets.
        room, self.size, self._near = hardware.linked_devices, 1, 1
        for axis in reversed(MESH_AXES):
            near = min(sizes[axis], room)
            room //= near
            if axis in axes:
                self.size *= sizes[axis]
                self._near *= near
        self._far = self.size / self._near
        # In a torus, a group has the links of those directions that it spans.
        linked = min(hardware.linked_devices, math.prod(sizes.values()))
        spanned = max(1 / hardware.torus_dimensions, math.log(self._near) / math.log(max(linked, 2)))
        self._link = 1e9 * efficiency * hardware.link_bandwidth * spanned
        self._network = 1e9 * efficiency * hardware.network_bandwidth
        self._hop = 1e-6 * hardware.latency_us

    def gather(self, whole_bytes: float) -> float:
        """An all-gather, or a reduce-scatter. Each of a node's devices brings its own share over the network."""
        near, far = self._near, self._far
        passing = max((1 - 1 / near) / self._link, (1 - 1 / far) / near / self._network)
        return whole_bytes * passing + (near + far - 2) * self._hop

    def exchange(self, own_bytes: float) -> float:
        """An all-to-all."""
        passing = max((self._near - 1) / self._link, (self.size - self._near) / self._network)
        return own_bytes / self.size * passing + (self._near + self._far - 2) * self._hop

    def shift(self, own_bytes: float) -> float:
        """Each device sends to the next."""
        return own_bytes / (self._link if self._far == 1 else self._network) + self._hop
