"""What a call asks of a GPU, in the units that cost time on a real one."""

from dataclasses import dataclass, field


@dataclass
class Counts:
    """The work that has been queued, and the waits for it.

    Attributes
    ----------
    grids : the name and the number of thread blocks of each launch of the product's kernels.
    library_launches : the operations on arrays, for each of which CuPy would launch a kernel.
    waits : how often the host blocked on work that was not yet known to have ended.
    uploads, uploaded_bytes, downloaded_bytes : the copies between the host and the GPU.
    """

    grids: list[tuple[str, int]] = field(default_factory=list)
    library_launches: int = 0
    waits: int = 0
    uploads: int = 0
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0

    @property
    def launches(self):
        return len(self.grids) + self.library_launches

    @property
    def bytes_moved(self):
        return self.uploaded_bytes + self.downloaded_bytes

    def blocks_of(self, name):
        """Return the number of thread blocks in each launch of a kernel."""
        return [n_blocks for kernel, n_blocks in self.grids if kernel == name]
