"""pytest entry point. It lives outside the package so that pytest starts without importing unrace."""
