"""Links between independent jobs: their rendezvous, and the transport by NIXL between hosts."""
