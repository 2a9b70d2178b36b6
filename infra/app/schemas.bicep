param namespaceName string
param appId string

var role = loadJsonContent('roles.json')['Schema Registry Reader']

resource namespace 'Microsoft.EventHub/namespaces@2024-01-01' existing = {
  name: namespaceName
}

resource access 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  scope: namespace
  name: guid(namespace.id, appId, role)
  properties: {
    principalId: appId
    principalType: 'ServicePrincipal'
    roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', role)
  }
}

// The endpoint reads https://HOST:443/.
output namespaceHost string = split(split(namespace.properties.serviceBusEndpoint, '/')[2], ':')[0]
