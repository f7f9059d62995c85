package sidelight.client;

import static java.nio.charset.StandardCharsets.UTF_16;
import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.stream.Collectors.joining;

import java.io.IOException;
import java.net.URI;
import java.net.URISyntaxException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.GeneralSecurityException;
import java.security.KeyStore;
import java.security.cert.CertificateException;
import java.security.cert.CertificateFactory;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;

/** Reads addresses, tokens and authorities. No error quotes what may be a secret. */
final class Settings {
  private static final int DEFAULT_PORT = 7450;
  private static final int MAX_PORT = 65535;

  private Settings() {}

  static String address(String text) {
    String advice = "an address is not valid; write it like https://monitor:7450, with no user or query";
    try {
      boolean isUrl = text.contains("://");
      var url = new URI((isUrl ? text : "http://" + text).replaceAll("/+$", ""));
      if (!text.matches("[^@?#]+") || url.getHost() == null || url.getPort() > MAX_PORT
          || !String.valueOf(url.getScheme()).matches("https?")) {
        throw SidelightException.invalid(advice);
      }
      return isUrl || url.getPort() >= 0
          ? url.toString()
          : "http://" + url.getHost() + ":" + DEFAULT_PORT + url.getRawPath();
    } catch (URISyntaxException malformed) {
      throw SidelightException.invalid(advice);
    }
  }

  static String token(String text, Object where) {
    String token = text.strip().replaceFirst("^Bearer ", "");
    if (!token.matches("[!-~]+")) {
      throw SidelightException.invalid(
          where + " must hold one word of ASCII; copy it again from `sidelight token`");
    }
    return token;
  }

  static String readToken(Path file) {
    try {
      byte[] bytes = Files.readAllBytes(file);
      // UTF-16 begins with one of these two bytes, which UTF-8 never has.
      boolean isWide = bytes.length > 0 && (bytes[0] == (byte) 0xfe || bytes[0] == (byte) 0xff);
      var lines = new String(bytes, isWide ? UTF_16 : UTF_8).replace("\uFEFF", "").lines();
      return token(lines.filter(line -> !line.strip().startsWith("#")).collect(joining("\n")), file);
    } catch (IOException failure) {
      throw SidelightException.invalid(file + ": " + failure.getClass().getSimpleName()
          + "; check the path, and that this user may read it");
    }
  }

  static SSLContext trusting(Path file) {
    try (var pem = Files.newInputStream(file)) {
      var store = KeyStore.getInstance(KeyStore.getDefaultType());
      store.load(null, null);
      for (var certificate : CertificateFactory.getInstance("X.509").generateCertificates(pem)) {
        store.setCertificateEntry("authority-" + store.size(), certificate);
      }
      if (store.size() == 0) {
        throw new CertificateException("it holds no certificate");
      }
      var trust = TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
      trust.init(store);
      var context = SSLContext.getInstance("TLS");
      context.init(null, trust.getTrustManagers(), null);
      return context;
    } catch (IOException | GeneralSecurityException failure) {
      throw SidelightException.invalid(
          file + ": " + failure + "; give a PEM file with BEGIN CERTIFICATE in it");
    }
  }
}
