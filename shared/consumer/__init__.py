"""The resilient consumer. It knows no homes and no Azure.

The names below are its public API, and all that a handler needs.
"""

from shared.consumer.consumer import Consumer
from shared.consumer.delivery import Batch, Delivery
from shared.consumer.errors import BadEvent, Unavailable, raise_for_status
from shared.consumer.policy import Exponential, Fixed
from shared.consumer.ports import Event

__all__ = [
    "BadEvent",
    "Batch",
    "Consumer",
    "Delivery",
    "Event",
    "Exponential",
    "Fixed",
    "Unavailable",
    "raise_for_status",
]
