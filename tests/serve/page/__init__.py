"""The page, in Chromium. This is a package so that its tests can share a browser, and close it when they are done."""
