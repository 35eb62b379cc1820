"""The second proof: both whole models run natively on other inputs, and their outputs are compared."""
