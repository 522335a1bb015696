"""Everything that is kept running. A unit is a set of processes that live and die as one."""
