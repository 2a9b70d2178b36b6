"""Event Hubs on loopback and in memory, for the real SDK to talk to over AMQP 1.0.

It has the service's key hash, exclusive receivers, limit of five readers and size limit. It checks
no token and throttles nothing. Run it alone with `python -m tests.broker PORT hub:partitions ...`.
"""

from tests.broker.server import Broker

__all__ = ["Broker"]
