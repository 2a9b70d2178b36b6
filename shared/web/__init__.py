"""The resident's and the operator's pages, and the JSON behind them."""
