"""The status page. `static/` is what the browser runs, as it is written: `app.js` is the place to start reading."""
