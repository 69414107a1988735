"""The web page, in Chromium and against the real server. CHROMIUM names the browser, if it is not `chromium`."""
