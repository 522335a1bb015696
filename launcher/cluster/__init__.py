"""All that talks to Ray, which does membership and placement. It needs the extra `ray`."""
