package sidelight.client;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpHandler;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.URLDecoder;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.stream.Collectors;
import java.util.stream.Stream;

/** A server on loopback that gives its replies in order, and then the last one again. */
final class FakeServer {
  /** As the last part of a stream, it drops the connection with the body unfinished. */
  static final Object CUT = new Object();

  final List<HttpExchange> requests = new CopyOnWriteArrayList<>();
  private final ExecutorService threads = Executors.newCachedThreadPool();
  private final HttpServer server;

  FakeServer(HttpHandler... replies) throws IOException {
    server = HttpServer.create(new InetSocketAddress("127.0.0.1", 0), 0);
    server.setExecutor(threads);
    server.createContext("/", exchange -> {
      requests.add(exchange);
      replies[Math.min(requests.size(), replies.length) - 1].handle(exchange);
    });
    server.start();
  }

  String url() {
    return "http://127.0.0.1:" + server.getAddress().getPort();
  }

  List<String> sent(String header) {
    return requests.stream()
        .map(request -> String.valueOf(request.getRequestHeaders().getFirst(header)))
        .collect(Collectors.toList());
  }

  Set<String> query(int request) {
    return Stream.of(requests.get(request).getRequestURI().getRawQuery().split("&"))
        .map(pair -> URLDecoder.decode(pair, UTF_8))
        .collect(Collectors.toSet());
  }

  void stop() {
    threads.shutdownNow();
    server.stop(0);
  }

  /** In the body, an apostrophe stands for a quotation mark. */
  static HttpHandler answer(int status, Object... parts) {
    return exchange -> {
      exchange.sendResponseHeaders(status, 0);
      for (Object part : parts) {
        if (part == CUT) {
          // HttpClient may drop what it has not yet passed on when the connection fails.
          pause(200);
          throw new IOException("cut");
        } else if (part instanceof Integer) {
          pause((Integer) part);
        } else {
          exchange.getResponseBody().write(part.toString().replace('\'', '"').getBytes(UTF_8));
          exchange.getResponseBody().flush();
        }
      }
      exchange.close();
    };
  }

  /** Each text is a chunk, and each number a pause in milliseconds. */
  static HttpHandler stream(Object... parts) {
    return exchange -> {
      exchange.getResponseHeaders().set("Content-Type", "text/event-stream");
      answer(200, parts).handle(exchange);
    };
  }

  static void pause(int millis) throws IOException {
    try {
      Thread.sleep(millis);
    } catch (InterruptedException stopped) {
      throw new IOException(stopped);
    }
  }
}
