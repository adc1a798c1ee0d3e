# Finds the operation that makes a gradient NaN.
detect_anomaly: true
