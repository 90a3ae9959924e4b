"""OpenAI's API, as a front on the scheduler. It needs the extra `serve`."""
