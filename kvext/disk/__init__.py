"""The prefix cache on disk, which outlives the process and which several processes can share."""
