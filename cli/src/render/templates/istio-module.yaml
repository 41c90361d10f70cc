url: ${url}
imagePullSecret: ${pull_secret}
failStrategy: ${fail_strategy}
${environment}
pluginConfig:
  ${policy}
