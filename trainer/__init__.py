"""The processes that use torch: the fork server, the launcher, the ranks and the writer."""
