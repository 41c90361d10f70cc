- applyTo: CLUSTER
  match:
    context: ${context}
  patch:
    operation: ADD
    value:
      ${cluster}
