"""What `serve` says of itself: the status page, the metrics and the log of requests.

status.py       the routes, with access.py for who may use them
reports.py      the JSON that the page shows, with stored.py for the conversations on disk
journal.py      the running and the recent requests, with explaining.py for why one was slow
metrics.py      for Prometheus
status.html     the page, with status.css, status.js and dom.js. They are served as they are.
"""
