"""Results, output, usage and events of Apache Mesos tasks, from a Sidelight aggregator."""

from ._client import Chunk, Client, Result
from ._transport import SidelightError

__all__ = ["Chunk", "Client", "Result", "SidelightError"]
