"""The other engines that kvext is measured beside, and the files that they load."""
