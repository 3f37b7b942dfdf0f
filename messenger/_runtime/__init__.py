"""What all the connections of one messenger share: its view of the host, timers and wait queues."""
